"""The steps of one call of a boosting estimator's `fit`."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier

from fasttrees.data.binning.binned_matrix import fetch_bins
from fasttrees.data.input.frame import is_dask_collection
from fasttrees.distributed.tree_learner import DataParallelTreeLearner
from fasttrees.estimators.base import resolve_max_features
from fasttrees.estimators.boosting import auto_params, validation
from fasttrees.estimators.boosting.auto_params import ResolvedParams, is_auto
from fasttrees.estimators.boosting.offsets import add_offsets
from fasttrees.estimators.boosting.outcome import CheckpointFactory, FitContext, FitOutcome
from fasttrees.estimators.boosting.params import expand_per_output_param
from fasttrees.estimators.boosting.progress import RoundMonitor
from fasttrees.estimators.boosting.scoring import make_raw_scorer
from fasttrees.estimators.boosting.search import search_params
from fasttrees.estimators.constraints import (
    parse_interaction_constraints,
    parse_monotonic_constraints,
    parse_offset_columns,
)
from fasttrees.estimators.fit_input import FitInput
from fasttrees.estimators.training_data import build_training_data
from fasttrees.kernels.runtime import resolve_n_threads
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.feature_transform import FeatureTransform
from fasttrees.train.boosting.custom_loss import CustomLossAdapter
from fasttrees.train.boosting.derived_features import DerivedFeatures
from fasttrees.train.boosting.eval_set import EvalSet
from fasttrees.train.boosting.params import BoostingParams
from fasttrees.train.boosting.shard import RowSamplingParams
from fasttrees.train.boosting.target_encoding import find_encoded_features
from fasttrees.train.boosting.training_loop import (
    train_on_features,
    train_with_folds,
)
from fasttrees.train.boosting.warm_start import predict_raw, predict_training_raw
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.progress_bar import open_progress_bar
from fasttrees.utils.typing import Int64Array

if TYPE_CHECKING:
    from fasttrees.estimators.boosting.base import BaseGradientBoosting


def _get_input_rows(data: TrainingData) -> Int64Array:
    return np.arange(len(data.y)) if data.input_rows is None else data.input_rows


class FitTask:
    """Construction prepares the data and loss, and `run` trains. `estimator` is only read."""

    def __init__(
        self,
        estimator: "BaseGradientBoosting",
        training: FitInput,
        validation_input: FitInput | None,
        groups: ArrayLike | None,
    ) -> None:
        self._estimator = estimator
        self._init_model = estimator._get_init_model()
        self._raw_training = training
        self._groups = groups
        self._seed = estimator._resolve_seed()
        self._params = estimator.get_params(deep=False)
        if self._init_model is not None:
            self._seed = estimator._seed
            self._params = estimator._get_warm_start_params()
        self._n_threads = resolve_n_threads(estimator.n_jobs)

        self._targets = estimator._encode_targets(training, validation_input, self._init_model)
        data = build_training_data(estimator, self._targets.training, self._init_model)
        self._transform = self._make_feature_transform(data)
        self._data = add_offsets(data, self._targets.training, self._transform)
        self._validation_data = None
        if self._targets.validation is not None:
            self._validation_data = self._bin_like_training(self._targets.validation)
        self._make_loss()
        self._loss_magnitude_range = auto_params.compute_loss_magnitude_range(
            self._data, self._loss
        )
        self._early_stopping = estimator._uses_early_stopping(
            validation_input is not None, len(data.y)
        )

    def _make_feature_transform(self, data: TrainingData) -> FeatureTransform:
        exposure = self._params.get("exposure")
        transform = parse_offset_columns(exposure, self._params["offset"], data.schema)
        if self._init_model is None:
            return transform
        return dataclasses.replace(
            self._init_model._feature_transform,
            exposure=transform.exposure,
            offset=transform.offset,
        )

    def _bin_like_training(self, fit_input: FitInput) -> TrainingData:
        """Return validation or evaluation rows, binned like the training rows."""
        data = build_training_data(self._estimator, fit_input, self._init_model, self._data)
        return add_offsets(data, fit_input, self._transform)

    def _add_init_predictions(self, data: TrainingData) -> TrainingData:
        if self._init_model is None:
            return data
        raw = predict_raw(self._init_model, data, {}, self._n_threads)
        return data._replace(init_raw_predictions=raw)

    def _make_loss(self) -> None:
        pilot_params = BoostingParams(
            max_rounds=1,
            learning_rate=1.0,
            max_leaves=None,
            min_samples_leaf=1,
            n_sampled_features=1,
            seed=self._seed,
            n_threads=self._n_threads,
            feature_transform=self._transform,
        )
        estimator = self._estimator
        loss, loss_params = estimator._make_loss(
            self._data, self._targets, self._params, pilot_params
        )
        self._params.update(loss_params)
        self._loss = loss
        if not isinstance(estimator.loss, str):
            rows = _get_input_rows(self._data)
            if self._validation_data is not None:
                n_input_rows = len(self._raw_training.y)
                rows = np.append(rows, n_input_rows + _get_input_rows(self._validation_data))
            targets = self._data.get_training_targets()
            self._loss = CustomLossAdapter(estimator.loss, loss, targets, rows)
        if self._init_model is not None:
            self._check_warm_start(self._init_model)

    def _check_warm_start(self, init_model: Ensemble) -> None:
        old_transform = init_model._feature_transform
        is_compatible = (
            init_model.link is self._loss.link
            and len(init_model) // init_model._n_groups == len(self._loss.outputs)
            and old_transform.exposure == self._transform.exposure
            and old_transform.offset == self._transform.offset
        )
        if not is_compatible:
            raise ValueError(
                "warm_start=True requires the link function, the number of outputs, the exposure "
                "and the offset of the fitted model. Restore them, or set warm_start=False."
            )

    def _resolve_params(self, selected: Mapping[str, Any]) -> ResolvedParams:
        """Resolve each "auto" that is not among the `selected` parameters."""
        params = self._params | dict(selected)
        resolved = auto_params.resolve_auto_params(
            params, self._data, self._loss, self._early_stopping
        )
        if self._init_model is not None and is_auto(params["n_estimators"]):
            n_rounds = resolved.n_estimators + self._init_model._n_groups
            resolved = resolved._replace(n_estimators=n_rounds)
        return resolved

    def _make_boosting_params(self, resolved: ResolvedParams) -> BoostingParams:
        estimator = self._estimator
        schema = self._data.schema
        loss = self._loss
        offset_features = self._transform.offset_features
        is_ordered = not loss.link.is_multiclass
        signs = parse_monotonic_constraints(estimator.monotonic_cst, schema, is_ordered)
        if signs[offset_features].any():
            raise ValueError(
                "monotonic_cst must be 0 for the exposure and offset columns, which are not "
                "features."
            )
        n_features = max(1, len(schema) - len(offset_features))
        subsample = float(resolved.subsample)
        by_gradient = subsample < 1 and resolved.sampling == "gradient"
        make_scorer = functools.partial(make_raw_scorer, loss=loss, classes=self._targets.classes)
        return BoostingParams(
            max_rounds=int(resolved.n_estimators),
            learning_rate=float(resolved.learning_rate),
            max_leaves=None if resolved.max_leaf_nodes is None else int(resolved.max_leaf_nodes),
            min_samples_leaf=int(resolved.min_samples_leaf),
            n_sampled_features=resolve_max_features(resolved.max_features, n_features, math.ceil),
            seed=self._seed,
            n_threads=self._n_threads,
            max_depth=None if estimator.max_depth is None else int(estimator.max_depth),
            l1_regularization=float(estimator.l1_regularization),
            l2_regularization=expand_per_output_param(
                "l2_regularization", resolved.l2_regularization, len(loss.outputs)
            ),
            min_split_gain=float(estimator.min_split_gain),
            split_noise=float(resolved.split_noise),
            row_sampling=RowSamplingParams(subsample, by_gradient),
            monotonic_signs=signs,
            interactions=parse_interaction_constraints(estimator.interaction_cst, schema),
            use_target_encoding=bool(estimator.level_statistics),
            use_category_pairs=bool(resolved.category_pairs),
            use_calendar_features=bool(resolved.calendar_features),
            feature_transform=self._transform,
            n_iter_no_change=int(resolved.n_iter_no_change) if self._early_stopping else None,
            tolerance=float(estimator.tol),
            loss_magnitude_range=self._loss_magnitude_range,
            scorer=None if estimator.scoring is None else make_scorer(estimator.scoring),
            extra_scorers=list(map(make_scorer, estimator._get_eval_metrics().values())),
        )

    def _split_rows(self, params: BoostingParams, fraction: float) -> validation.ValidationSplit:
        """Group the dependent rows, and set aside validation rows if the fit needs them."""
        estimator = self._estimator
        rows = validation.InputRows(self._targets.training, self._groups, is_classifier(estimator))
        if self._early_stopping and self._validation_data is None:
            return validation.split_rows(
                estimator, self._data, rows, self._loss, fraction, self._seed
            )
        # Groups also divide the rows for the cross-fitting of target encodings.
        may_use_pairs = params.use_category_pairs or self._early_stopping
        data = self._data
        if self._groups is not None or may_use_pairs or find_encoded_features(data.schema):
            data = validation.group_rows(data, rows)
        return validation.ValidationSplit(
            data, [], "best on X_val" if self._early_stopping else validation.NO_VALIDATION
        )

    def _prepare_rows(self, data: TrainingData, params: BoostingParams) -> TrainingData:
        """Add the predictions of a continued model, and append the rows of `X_val`."""
        if self._init_model is not None:
            loss = self._loss.select_rows(slice(len(data.y)))
            columns = DerivedFeatures(data, loss, params).select_columns(params)
            raw = predict_training_raw(self._init_model, data, columns, self._n_threads)
            data = data._replace(init_raw_predictions=raw)
        if self._validation_data is not None:
            data = data.append_validation_data(self._add_init_predictions(self._validation_data))
        return data._replace(feature_matrix=None)  # training reads only the bins

    def _make_eval_set(self, fit_input: FitInput, params: BoostingParams) -> EvalSet:
        targets = self._estimator._encode_targets(self._raw_training, fit_input, self._init_model)
        assert targets.validation is not None
        data = self._add_init_predictions(self._bin_like_training(targets.validation))
        loss = self._loss
        if isinstance(loss, CustomLossAdapter):
            loss = loss.replace_rows(_get_input_rows(data))
        return EvalSet(data, loss, params)

    def _search_params(self, folds: list[DerivedFeatures]) -> ResolvedParams:
        def make_params(values: Mapping[str, Any]) -> BoostingParams:
            return self._make_boosting_params(self._resolve_params(values))

        auto_names = [name for name, value in self._params.items() if is_auto(value)]
        return self._resolve_params(search_params(folds, auto_names, make_params))

    def run(self, eval_inputs: Mapping[str, FitInput]) -> FitOutcome:
        """Select the parameters and train the model."""
        resolved = self._resolve_params({})
        params = self._make_boosting_params(resolved)
        eval_sets = {name: self._make_eval_set(item, params) for name, item in eval_inputs.items()}
        split = self._split_rows(params, resolved.validation_fraction)
        data = self._prepare_rows(split.data, params)
        if split.folds:  # on a cluster, a matrix this small is faster to fit locally
            data = data._replace(bins=fetch_bins(data.bins))
        features = DerivedFeatures(data, self._loss, params)
        folds = [
            DerivedFeatures(data.select_fold(fold), self._loss.select_rows(np.hstack(fold)), params)
            for fold in split.folds
        ]
        has_validation = bool(folds) or data.validation_mask is not None
        if self._init_model is None and self._early_stopping and has_validation:
            resolved = self._search_params(folds or [features])
            params = self._make_boosting_params(resolved)

        final_params = self._params | resolved._asdict()
        final_params["early_stopping"] = split.data.validation_mask is not None
        final_params["cv"] = None
        final_params["max_bins"] = data.max_bins
        context = FitContext(
            seed=self._seed,
            classes=self._targets.classes,
            params=final_params,
            round_selection=split.description,
            init_model=self._init_model,
        )
        return self._train(features, folds, eval_sets, params, context)

    def _train(
        self,
        features: DerivedFeatures,
        folds: list[DerivedFeatures],
        eval_sets: Mapping[str, EvalSet],
        params: BoostingParams,
        context: FitContext,
    ) -> FitOutcome:
        """Run the rounds. If a worker is lost, raise the error with a resumable model."""
        estimator = self._estimator
        if is_dask_collection(features.data.bins):
            factory = functools.partial(DataParallelTreeLearner, n_jobs=estimator.n_jobs)
            params = params._replace(make_tree_learner=factory)
        resume_params = {
            "n_estimators": params.max_rounds,
            "early_stopping": self._early_stopping,
            "warm_start": True,
        }
        checkpoints = CheckpointFactory(estimator, context, {} if folds else resume_params)
        verbose = estimator.verbose
        log_period = verbose if type(verbose) is int and verbose > 0 else None
        n_new_rounds = params.max_rounds - (self._init_model._n_groups if self._init_model else 0)
        with open_progress_bar(False if log_period else verbose, n_new_rounds, "round") as update:
            monitor = RoundMonitor(
                metric_names=[estimator._get_metric_name(), *estimator._get_eval_metrics()],
                eval_sets=eval_sets,
                callbacks=estimator.callbacks or (),
                log_period=log_period,
                update_progress=update,
                build_checkpoint=checkpoints.from_state,
            )
            if folds:
                result = train_with_folds(features, folds, params, monitor)
            else:
                result = train_on_features(features, params, self._init_model, monitor)
        if result.error is None:
            return FitOutcome(context, result, monitor.evals_result)
        if len(result.ensemble):
            result.error.model = checkpoints.from_result(result, monitor.evals_result)
        raise result.error
