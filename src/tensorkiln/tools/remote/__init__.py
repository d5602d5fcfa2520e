"""Running a bundle on a remote machine (an emulator, a board or a phone), through a command that starts our runner."""
