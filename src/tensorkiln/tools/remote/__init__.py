"""Running a bundle in an emulator or on a device, through a command that starts our runner there."""
