"""The one mechanism behind local updates: a second replica, the center, which an ordinary backend trains."""
