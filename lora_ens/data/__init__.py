"""Files in and out, examples, and what counts as the same answer."""

from lora_ens.data.example import NO_ANSWER, Example, grouped, sample
from lora_ens.data.examples import Columns, read_examples
from lora_ens.data.files import locked, replacing, require_writable
from lora_ens.data.matching import Match, Same, is_right, matcher
from lora_ens.data.seeds import digest, seed_for, stream
from lora_ens.data.tables.reading import open_table, read_text
from lora_ens.data.tables.sheet import Need, Sheet, column_key
from lora_ens.data.tables.writing import write_table
from lora_ens.data.unanswerable import without_answer
