"""Site models: a shared model personalised on one site's rows, with no message or privacy cost."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import InputError
from ..core.files import require_writable, write_files_atomically
from ..core.threads import limit_blas_threads
from ..datasets.dataset import Dataset, concatenate_datasets
from ..datasets.labels import encode_labels
from ..datasets.schema_casting import cast_to_schema
from ..evaluation.drift import check_column_drift
from ..models.model import MODEL_FILE_NAME, SITE_MODEL_FILE_NAME, Model, find_model_file
from ..strategies.auto.personalisation import personalise_model
from .parser_file import PARSERS_FILE_NAME, get_column_parsers, serialise_parsers
from .run_directory import PRIVATE_FILE_NAMES, is_column_split

if TYPE_CHECKING:
    from ..datasets.io.batch_reader import SchemaReader


@limit_blas_threads()
def build_site_model(
    shared_model: Model, dataset: Dataset, refitted_model: Model | None = None
) -> Model:
    """Return a site's personalised model, for simulations, real peers, estimators and `adapt`.

    Args:
        shared_model: The federation's model. A column split's is returned unchanged.
        dataset: The site's training rows, with every column of the model's schema. If none is
            labelled, no personalisation is applied.
        refitted_model: The site's `Result.site_model`: the model fitted again with no noise on
            this site's contribution. If given, it replaces `shared_model` as the starting point.
    """
    initial_model = refitted_model or shared_model
    if not dataset.labelled_mask.any() or is_column_split(initial_model):
        return initial_model
    return personalise_model(initial_model, cast_to_schema(dataset, initial_model.schema))


def personalise_from_files(
    shared_model: Model,
    reader: SchemaReader,
    model_directory: Path,
    data_paths: Sequence[Path],
    output_directory: Path,
) -> tuple[int, list[str]]:
    """Personalise `shared_model` on a site's data files, and save both models.

    Args:
        shared_model: The model to personalise.
        reader: The reader for that model's schema.
        model_directory: The directory that `shared_model` was loaded from.
        data_paths: The site's files, which must have the target column.
        output_directory: The directory to write to. It must not contain another shared model.

    Returns:
        The number of labelled rows, and notes for the user.
    """
    if is_column_split(shared_model):
        raise InputError("A column split has no site models. Train it again with the new rows.")
    require_writable(output_directory)
    shared_model_bytes = find_model_file(model_directory).read_bytes()
    output_model_path = output_directory / MODEL_FILE_NAME
    if output_model_path.exists() and output_model_path.read_bytes() != shared_model_bytes:
        raise InputError(
            f"{output_directory} holds another run's model, which would be lost. Change `out`."
        )

    datasets = [reader.read_dataset(path, require_target=True) for path in data_paths]
    for dataset in datasets:
        # Validated before concatenation, so that an error names the label's file and line.
        encode_labels(dataset, shared_model.schema.classes)
    training_dataset = concatenate_datasets(datasets)
    label_count = int(training_dataset.labelled_mask.sum())
    if not label_count:
        raise InputError(
            f"No row has a label. Fill in {shared_model.schema.target!r} for some rows."
        )

    site_model = build_site_model(shared_model, training_dataset)
    contents_by_name = {
        MODEL_FILE_NAME: shared_model_bytes,
        SITE_MODEL_FILE_NAME: site_model.serialise_site_model(shared_model_bytes),
        PARSERS_FILE_NAME: serialise_parsers(get_column_parsers(datasets[0])),
    }
    write_files_atomically(output_directory, contents_by_name, PRIVATE_FILE_NAMES)
    notes = []
    for dataset in datasets:
        notes += dataset.notes
        notes += check_column_drift(shared_model, dataset)
    return label_count, notes
