#[derive(Default)]
pub struct Faults;
impl Faults {
    pub fn strike(&self) -> std::io::Result<()> {
        Ok(())
    }
}
