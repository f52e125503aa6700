"""The methods that MILTS is compared with, which include those of the breast study."""
