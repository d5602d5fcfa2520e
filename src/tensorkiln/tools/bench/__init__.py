"""`tensorkiln bench`: a model beside other engines."""
