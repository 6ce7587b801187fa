"""What every operator is made of: loops and index maps, regions, the builder, and the registries."""
