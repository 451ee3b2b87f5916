"""The Flower ServerApp and ClientApp, and the runtime that joins them in one process."""
