"""Finding akv's events in what a test has logged."""


def logged(caplog, event):
    return [each.getMessage() for each in caplog.records if f"'{event}'" in each.getMessage()]
