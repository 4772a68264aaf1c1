"""The agent that the boot script starts on each instance of a run."""
