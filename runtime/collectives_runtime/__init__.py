"""The private engine behind `collectives`. Nothing here is a public interface."""
