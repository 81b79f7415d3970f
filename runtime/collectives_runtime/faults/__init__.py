"""No silent hang: what each rank called, and what to say when a call cannot finish."""
