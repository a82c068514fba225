"""Estimators based on CART: decision trees, bagging, random forests and extra trees."""
