//! Whether the quotes in a table delimit cells, or are part of them. Spreadsheets quote a TSV file as they
//! do a CSV file, but `awk` and `"\t".join` do not, so only the whole file can tell.

const MALFORMED: &str = "text follows the closing quote of a cell that starts here: quote the whole \
                         cell, and double the quotes in it";
const UNCLOSED: &str = "a quote in the row that starts here is never closed";
const AMBIGUOUS: &str = "it is ambiguous whether a quote here joins several rows into one cell, or \
                         is part of the text: save the file as CSV or JSON";

/// Where a quoting reader is within a cell.
#[derive(Clone, Copy, Default, PartialEq)]
enum CellState {
    #[default]
    Start,
    Plain,
    Quoted,
    /// Just after a quote that ends the cell, unless another follows.
    Closed,
    /// In the spaces after that.
    Trailing,
}

#[derive(Default)]
pub(super) struct Quoting {
    separator: u8,
    columns: usize,
    state: CellState,
    /// The line in which the last quoted cell began.
    opened: usize,
    /// The first such line whose cell has text after its closing quote.
    malformed: Option<usize>,
    /// The first whose cell holds a separator or a line break.
    spanning: Option<usize>,
    has_bare_quote: bool,
    has_doubled_quote: bool,
    /// Whether some line is no whole row by itself.
    has_ragged_line: bool,
}

impl Quoting {
    pub fn new(separator: u8, columns: usize) -> Self {
        Self {
            separator,
            columns,
            ..Self::default()
        }
    }

    /// Takes a line with its end.
    pub fn scan(&mut self, number: usize, line: &[u8]) {
        let cells = 1 + line.iter().filter(|byte| **byte == self.separator).count();
        self.has_ragged_line |= cells != self.columns && !line.trim_ascii().is_empty();
        for byte in line {
            let ends_cell = *byte == self.separator || *byte == b'\n';
            self.state = match (self.state, byte) {
                (CellState::Quoted, b'"') => CellState::Closed,
                (CellState::Quoted, _) => {
                    if ends_cell {
                        self.spanning.get_or_insert(self.opened);
                    }
                    CellState::Quoted
                }
                _ if ends_cell => CellState::Start,
                (CellState::Start, b'"') => {
                    self.opened = number;
                    CellState::Quoted
                }
                (CellState::Closed, b'"') => {
                    self.has_doubled_quote = true;
                    CellState::Quoted
                }
                (CellState::Closed | CellState::Trailing, b' ') => CellState::Trailing,
                (CellState::Closed | CellState::Trailing, _) => {
                    self.malformed.get_or_insert(self.opened);
                    CellState::Plain
                }
                (CellState::Start | CellState::Plain, _) => {
                    self.has_bare_quote |= *byte == b'"';
                    CellState::Plain
                }
            };
        }
    }

    /// Returns whether quotes delimit the cells of the scanned lines, or a line and its problem.
    pub fn is_used(&self) -> Result<bool, (usize, &'static str)> {
        let is_open = self.state == CellState::Quoted;
        let may_be_unquoted = self.separator == b'\t' && !self.has_ragged_line;
        // A writer that quotes never leaves a quote bare, and only such a writer doubles them.
        let is_careless = is_open || self.malformed.is_some();
        let spanning = self
            .spanning
            .filter(|_| may_be_unquoted && self.columns > 1);
        if may_be_unquoted && (self.has_bare_quote || is_careless && !self.has_doubled_quote) {
            Ok(false)
        } else if let Some(line) = self.malformed {
            Err((line, MALFORMED))
        } else if is_open {
            Err((self.opened, UNCLOSED))
        } else if let Some(line) = spanning {
            Err((line, AMBIGUOUS))
        } else {
            Ok(true)
        }
    }
}
