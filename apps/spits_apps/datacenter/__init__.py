"""A datacenter simulator after Olivetti (University of Bologna, 2013), for Google's 2011 trace."""
