"""Conversion of LightGBM, XGBoost and scikit-learn models to fitted estimators."""
