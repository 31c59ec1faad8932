"""One module for each part of the console. A view takes a Visit, and returns a Page or a whole response."""


class Page:
    def __init__(self, template: str, status: int = 200, /, **values: object) -> None:
        self.template, self.status, self.values = template, status, values
