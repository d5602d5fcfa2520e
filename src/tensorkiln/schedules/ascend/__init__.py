"""Schedules for Ascend NPUs: from the algorithms of one operator to a program of tiles."""
