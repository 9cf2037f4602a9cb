"""Drop-in replacements for other runtimes' Python interfaces."""
