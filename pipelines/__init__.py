"""The bundled pipelines. This file lets an editable install find the folder; keep code out of it."""
