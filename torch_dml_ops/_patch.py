patch=None
