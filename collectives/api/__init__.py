"""The calls that `import collectives` gives: groups, worlds and windows."""
