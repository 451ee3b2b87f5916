"""The same study on real sites: a coordinator, and sites that dial out to it."""
