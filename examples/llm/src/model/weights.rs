//! A model's safetensors files, mapped so that a rank reads only the part it keeps.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};

use crate::files::weight_files;
use crate::kernels::Matrix;

pub struct Weights {
    files: Vec<Mmap>,
    tensors: BTreeMap<String, Entry>,
}

struct Entry {
    file: usize,
    bytes: Range<usize>,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Weights {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut weights = Self { files: Vec::new(), tensors: BTreeMap::new() };
        for name in weight_files(folder)? {
            let path = folder.join(name);
            weights.add(&path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(weights)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        // SAFETY: model files are not written in place, and the map lasts only while we load.
        let map = unsafe { Mmap::map(&File::open(path)?)? };
        let (header, metadata) = SafeTensors::read_metadata(&map)
            .context("it is cut short or not safetensors; delete it and fetch the model again")?;
        let data = size_of::<u64>() + header;
        for (name, info) in metadata.tensors() {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            let (file, dtype, shape) = (self.files.len(), info.dtype, info.shape.clone());
            self.tensors.insert(name, Entry { file, bytes, dtype, shape });
        }
        self.files.push(map);
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Matrix<'_>> {
        let (dtype, bytes) = self.get(name, &[rows, columns])?;
        Ok(Matrix { dtype, columns, bytes })
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<Tensor> {
        let (dtype, bytes) = self.get(name, &[len])?;
        Ok(Tensor::from_raw_buffer(bytes, dtype, &[len], &Device::Cpu)?.to_dtype(DType::F32)?)
    }

    /// Tells these weights from others, a fine-tune included, by a sample of every tensor.
    pub fn fingerprint(&self, hasher: &mut blake3::Hasher) {
        const SAMPLE_BYTES: usize = 1024;
        for (name, entry) in &self.tensors {
            let bytes = &self.files[entry.file][entry.bytes.clone()];
            let second_half = &bytes[bytes.len() / 2..];
            hasher.update(format!("{name} {:?} {:?}", entry.dtype, entry.shape).as_bytes());
            hasher.update(&second_half[..second_half.len().min(SAMPLE_BYTES)]);
        }
    }

    fn get(&self, name: &str, shape: &[usize]) -> Result<(DType, &[u8])> {
        let entry = self.tensors.get(name).with_context(|| format!("the weights lack {name}"))?;
        ensure!(
            entry.shape == shape,
            "{name} has the shape {:?}, but config.json implies {shape:?}",
            entry.shape
        );
        let dtype = match entry.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => bail!("{name} is {other:?}; use the model's f32, f16 or bf16 weights"),
        };
        Ok((dtype, &self.files[entry.file][entry.bytes.clone()]))
    }
}
