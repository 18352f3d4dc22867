"""How a check fails."""


class Violation(BaseException):
    """It is no `Exception`, since a copy engine takes any of those for a fault of its path."""


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)
