"""What sessions and memory share: URLs, connections, migrations and errors. It is internal."""

__all__: list[str] = []
