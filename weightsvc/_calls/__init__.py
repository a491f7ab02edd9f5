"""The public functions, such as `save` and `restore`, which join the packages below."""
