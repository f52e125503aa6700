# Model settings of the MILTS paper, shared by the cancer types. docs/methods.md gives the departures.
method: milts
cache: ../../runs/cache
