"""The LightningModule and the callbacks, as mixins that serve both Lightning packages."""
