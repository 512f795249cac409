"""The evaluator: it has models answer a dataset, has the replies judged, and says which model is best."""
