"""Self-contained HTML reports of a real or simulated fleet's history."""
