"""Communication between the roles: messages, sessions, sockets and credentials."""
