"""The reconciler, and the steps of one reconcile iteration."""
