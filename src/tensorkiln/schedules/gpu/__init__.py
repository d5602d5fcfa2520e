"""Schedules for GPUs: blocks, threads and shared memory."""
