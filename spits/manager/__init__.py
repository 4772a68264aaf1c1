"""The Job Manager, which assigns tasks until each is terminal: durable or permanently failed."""
