"""An environment with one tool, a calculator. configs/mix.yaml uses it for word problems.

task: {environment: examples/calculator.py:Calculator, rewards: {accuracy: final_number}}
"""

import operator

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


class Calculator:
    """Each episode gets an instance, whose method `calculate` is the model's tool."""

    def reset(self) -> str:
        """Begin an episode, and return text that is appended to the prompt."""
        return " Use the calculator for each step, and then state the result."

    def calculate(self, left: float, operation: str, right: float) -> str:
        """Adds, subtracts, multiplies or divides two numbers.

        Args:
            left: The first number.
            operation: One of + - * /
            right: The second number.
        """
        if operation not in OPERATIONS:
            raise ValueError(f"the operation must be one of {' '.join(OPERATIONS)}")
        return f"{OPERATIONS[operation](float(left), float(right)):.12g}"
