"""Cloud runs and the demo, which combine the runtime, the optimizer and the apps."""
