"""The Committer, which journals each task's first result and passes it to commit()."""
