"""`python -m oneloop` and `torchrun -m oneloop`."""

from oneloop.train import main

main()
