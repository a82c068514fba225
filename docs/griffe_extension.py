"""A Griffe extension for the API reference, loaded by mkdocs.yml."""

import griffe


class DropValueDocstrings(griffe.Extension):
    """Hide class attributes other than properties, which the class docstring already describes.

    On an imported class, the docstring of a field such as `n_estimators = 100` is that of `int`.
    """

    def on_attribute_instance(self, *, attr, **kwargs):
        if "property" not in attr.labels:
            attr.docstring = None
