"""A calculator for word problems. It reads the expression's syntax tree, and runs none of the model's text."""

import ast
import operator
from fractions import Fraction

OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculator(expression: str) -> str:
    """Work out an expression of numbers, brackets and + - * /.

    Args:
        expression: Such as (12.5 + 3) * 4 / 5.
    """
    if len(expression) > 200:
        raise ValueError("the expression is too long")
    return f"{float(_value(ast.parse(expression.strip(), mode='eval').body)):.15g}"


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int(number) | float(number)):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, operation, right) if type(operation) in OPERATIONS:
            return OPERATIONS[type(operation)](_value(left), _value(right))
    raise ValueError("expected only numbers, brackets and + - * /")
