"""`python -m oneloop` and `torchrun -m oneloop`, in the wheel."""

from oneloop.train import main

main()
