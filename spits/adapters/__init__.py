"""Adapters that run existing programs and libraries on the runtime."""
