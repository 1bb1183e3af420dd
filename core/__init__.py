"""Code that every other package uses: errors, options, serialisation, atomic files and threads."""
