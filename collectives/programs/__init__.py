"""A small compiler for the communication part of a model: HLO text or Python in, thunks out."""
