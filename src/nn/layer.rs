use serde::Deserialize;

use super::{AttentionLayer, LayerState, Mlp, Norm, Pass};
use crate::exec::Exec;

/// Where a block applies the norm n of a branch f.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Placement {
    /// `x + f(n(x))`.
    #[default]
    Pre,
    /// `n(x + f(x))`.
    Post,
}

/// One layer of a model: bare attention, or a residual block.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub attention: AttentionLayer,
    pub residual: Option<Residual>,
}

/// What a residual block adds to its attention.
#[derive(Clone, Debug)]
pub(crate) struct Residual {
    pub placement: Placement,
    pub attention_norm: Norm,
    pub mlp: Option<(Mlp, Norm)>,
}

impl Residual {
    fn before<'a>(&self, norm: &'a Norm) -> Option<&'a Norm> {
        (self.placement == Placement::Pre).then_some(norm)
    }

    fn after(&self, exec: Exec, norm: &Norm, y: &mut [f32]) {
        if self.placement == Placement::Post {
            norm.apply(exec, None, y);
        }
    }
}

impl Layer {
    pub fn flops_per_token(&self) -> usize {
        self.attention.flops_per_token() + self.flops_after_attention()
    }

    fn flops_after_attention(&self) -> usize {
        let mlp = self.residual.as_ref().and_then(|residual| residual.mlp.as_ref());
        self.attention.o.flops_per_row() + mlp.map_or(0, |(mlp, _)| mlp.flops_per_row())
    }

    /// `y = self(x)` for one block of rows, or in place without `x`. A pass without queries only
    /// updates the states.
    pub fn forward<S: Send>(
        &self,
        exec: Exec,
        (x, y): (Option<&[f32]>, &mut [f32]),
        pass: Pass<'_>,
        states: Option<&mut [S]>,
        pick: &(impl Fn(&mut S) -> &mut LayerState + Sync),
    ) {
        let width = self.attention.width();
        let norm = self.residual.as_ref().and_then(|residual| residual.before(&residual.attention_norm));
        let attended = self.attention.attend(exec, (norm, x.unwrap_or(y)), pass, states, pick);
        if attended.is_empty() {
            return;
        }
        exec.slice_blocks(y, width, self.flops_after_attention(), |exec, rows, y| {
            let values = |width| rows.start * width..rows.end * width;
            self.finish(exec, &attended[values(self.attention.o.inputs())], x.map(|x| &x[values(width)]), y);
        });
    }

    /// Everything after the operator, which treats each row by itself.
    fn finish(&self, exec: Exec, attended: &[f32], x: Option<&[f32]>, y: &mut [f32]) {
        let Some(residual) = &self.residual else { return self.attention.o.write(exec, attended, y) };
        if let Some(x) = x {
            y.copy_from_slice(x);
        }
        self.attention.o.add(exec, attended, y);
        residual.after(exec, &residual.attention_norm, y);
        if let Some((mlp, norm)) = &residual.mlp {
            let normed = residual.before(norm).map(|norm| norm.to_scratch(exec, y));
            let hidden = mlp.hidden(exec, normed.as_deref().unwrap_or(y));
            mlp.down().add(exec, &hidden, y);
            residual.after(exec, norm, y);
        }
    }
}
