"""The rows that say what the claims cost. Each function names the runs that it reads."""


def _minutes(*runs) -> str:
    return f"{sum(run.seconds for run in runs) / 60:.0f}"


def fourier_claims(bundled, bundled_score, few_shot, gpt2_numbers, pythia_numbers, roberta_numbers):
    yield "The bundled model's", _minutes(bundled, bundled_score)
    yield (
        "Embeddings, and the untuned model's errors",
        _minutes(few_shot, gpt2_numbers, pythia_numbers, roberta_numbers),
    )


def outlier_claims(bert, roberta, roberta_pair, esm):
    yield "BERT's", _minutes(bert)
    yield "RoBERTa's and the protein model's", _minutes(roberta, roberta_pair, esm)
