"""Running plans: on the extension, on CuPy and on the emulator."""
