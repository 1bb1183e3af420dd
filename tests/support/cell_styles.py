"""Formats of a cell, each as a function of the row number."""

STYLES = [
    lambda n: f"{n % 9 + 1},{n * 37 % 1000:03}",
    lambda n: f"{n % 9 + 1}.{n * 37 % 1000:03}",
    lambda n: f"{n},5",
    lambda n: f"{n}.25",
    lambda n: f"{n % 3}",
    lambda n: f"{n}",
    lambda n: f"{n} kg",
    lambda n: f"{n} lb",
    lambda n: f"${n}",
    lambda n: f">{n % 2}",
    lambda n: f"{n % 12 + 1:02}/{n % 7 + 1:02}/2024",
    lambda n: f"{n % 12 + 13}/01/2024",
    lambda n: f"01/{n % 12 + 13}/2024",
    lambda n: f"2024-01-{n % 28 + 1:02}",
    lambda n: f"name {n}",
    lambda n: ["red", "blue"][n % 2],
    lambda n: ["yes", "no"][n % 2],
    lambda n: "3+",
    lambda n: "-",
    lambda n: "",
]
