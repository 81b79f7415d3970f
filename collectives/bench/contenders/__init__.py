"""Who can make a single call: this library, and the contenders that it is compared with."""
