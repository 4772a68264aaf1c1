"""A simulator of job placement, node failures and spares in a grid, after Zharikov and Lukyanov."""
