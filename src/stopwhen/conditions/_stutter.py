class Stutter:
    def feed(self, piece: str) -> str | None:
        return None
