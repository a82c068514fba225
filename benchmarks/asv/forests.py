"""Single trees and forests."""

from fasttrees import DecisionTreeClassifier, RandomForestClassifier

from .datasets import ROW_COUNT, generate_dense_classification


class Forests:
    timeout = 600

    def setup(self):
        self.X, self.y = generate_dense_classification(ROW_COUNT)
        self.forest = RandomForestClassifier(10).fit(self.X, self.y)
        self.forest.predict_proba(self.X[:1000])
        DecisionTreeClassifier(pruning="cost_complexity").fit(self.X[:1000], self.y[:1000])

    def time_forest(self):
        RandomForestClassifier(10).fit(self.X, self.y)

    def time_tree(self):
        DecisionTreeClassifier().fit(self.X, self.y)

    def time_cross_validated_pruning(self):
        DecisionTreeClassifier(pruning="cost_complexity").fit(self.X[:20_000], self.y[:20_000])

    def time_predict_proba(self):
        self.forest.predict_proba(self.X)
