"""Jobs that ship with SPITS. They use only its public API."""
