"""`python -m weightsvc` is the same as the program `weightsvc`."""

from weightsvc._cli import main

if __name__ == "__main__":
    main()
